"""What each op computes, apart from any layout or schedule. Nothing here imports TVM."""
