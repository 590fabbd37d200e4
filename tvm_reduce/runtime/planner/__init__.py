"""From shapes and strides to kernel launches. Cython compiles these files as one unit.

They touch no Python object, so they also link into a library without Python.
"""
