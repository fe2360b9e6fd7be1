"""The boundary between front ends and the debugger: requests go in, and answers and events come out as plain data.

Start with `protocol.py`, which is all that a front end may know. `server.py` answers its requests from a `Shell`.
Nothing that crosses the boundary refers to a debugger, a page or a tensor, so a client can be in another process.

For that, `jobs.py` lists the processes that listen, and `wire.py` frames the messages. In the client, `remote.py` sends
requests through a `connection.py`. In the job, `job_socket.py` receives them and `attached.py` answers them, using
`handover.py` for those that must run on the program's stopped thread.
"""
