"""The two back ends, CUDA and host, behind one protocol over integer handles."""
