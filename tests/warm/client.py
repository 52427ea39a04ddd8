"""Has the server run what `python` was asked to, and then ends as that did."""

import marshal
import os
import signal
import socket
import sys

# The listing's own descriptor is gone by the time that it is looked at.
listed = os.listdir("/proc/self/fd")  # noqa: PTH208 (pathlib takes long to load)
files = [int(n) for n in listed if os.access(f"/proc/self/fd/{n}", os.F_OK)]
server = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
server.connect(f"{sys.argv[0].rpartition('/')[0]}/socket")
socket.send_fds(server, [marshal.dumps((os.getpid(), sys.argv, dict(os.environ), files))], files)
child = int(server.recv(20))
for number in (signal.SIGTERM, signal.SIGINT):
    signal.signal(number, lambda number, _: os.kill(child, number))
status = int(server.recv(20))
if status < 0:
    if -status in (signal.SIGTERM, signal.SIGINT):
        signal.signal(-status, signal.SIG_DFL)
    os.kill(os.getpid(), -status)
os._exit(status)
