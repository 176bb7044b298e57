"""All that warploom keeps on disk: the kernel cache, bundles and tuning tables."""
