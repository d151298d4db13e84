"""The native CPU kernels: C++ sources, and the loader of the library built from them."""
