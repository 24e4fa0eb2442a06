"""`burnish check`: tests this installation on its device, and writes a report to attach to a bug report.

`runner` starts a process for each stage and never imports torch. `worker` is such a process, `stages` has the
checks, and `tiny` has the models and the runs that they use.
"""
