//! Turns GGUF and safetensors files into tensorkiln graphs.
