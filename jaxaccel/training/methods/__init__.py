"""The built-in compressors. The file that is named after a method holds its class as `COMPRESSOR`."""
