"""The attention calls: from a checked problem to a kernel, through autograd and the operators."""
