"""Speed, size and accuracy figures. Run each as `python -m benchmarks.NAME` from the repository's root."""
