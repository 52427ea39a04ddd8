"""Starts ranks on this machine, on emulated hosts if asked.

A `LocalPool` asks a supervisor process to start the ranks, each of which runs `worker`. The
supervisor is a new process, or is forked by a fork server that has loaded torch already.
"""
