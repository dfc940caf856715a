"""Planning and running a job: chunks, threads, GPUs, Dask, and the tensor frameworks."""
