"""A grpcio server, held to the limits of the HTTP one. It needs the `grpc` extra."""
