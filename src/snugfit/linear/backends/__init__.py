"""Where the heavy arithmetic runs: on the CPU or a GPU, behind the protocol in `backend`."""
