//! GLSL templates, and the rules that fit them to a device.
