"""Records a network's `forward` as a graph of values, and compiles that graph to kernels over buffers."""
