"""The recorder: the cloud service that dry-runs the GPU stack on a device's GPU, and signs the recording.

It runs as four kinds of process. The *server* (`server/`) holds the keys and ends each device's TLS. The
*fork server* has only loaded the code, and forks a *worker* for each recording. A worker is confined and
holds no key. It compiles the model and forks a *runner*, which runs the GPU stack. Those three are in
`worker/`. The two sides import nothing of each other, and talk only by the messages in `ipc/`.
"""
