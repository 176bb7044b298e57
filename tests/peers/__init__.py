"""Other libraries' kernels. Each runs in a process of its own, because importing it patches the DSL."""
