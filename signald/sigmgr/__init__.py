"""`sigmgr`: starts and stops a platform's daemons, and looks after its store and certificates.

Start with `main.py`, which has the command line and names the module of each command.
"""
