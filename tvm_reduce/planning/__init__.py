"""From shapes and strides to a list of kernel launches."""
