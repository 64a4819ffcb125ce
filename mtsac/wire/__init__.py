"""The messages between the trainer and its workers, their encoding, and the sockets. Only this package imports zmq."""
