"""HTTP plumbing: sockets, connections, access control, bodies and errors."""
