//! A tensor graph compiler and runtime for Vulkan and the CPU.
