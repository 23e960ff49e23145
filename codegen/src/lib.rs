//! Turns a tensorkiln plan into SPIR-V and machine code.
