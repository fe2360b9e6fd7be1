"""TVM's Relax virtual machine."""
