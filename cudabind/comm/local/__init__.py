"""The transports without NCCL: among the threads of one process, and among one machine's host devices."""
