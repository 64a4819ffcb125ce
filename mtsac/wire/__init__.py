"""Messages, their codec, and the sockets. The only place that imports zmq."""
