"""Each attempt is made by a real process, confined and then free, on the test's own files and ports."""

import ast
import ctypes
import errno
import os
import shlex
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from grt_trust.os.confinement import MECHANISMS, landlock
from grt_trust.os.confinement.syscalls import ARCHITECTURES, CONDITIONAL, SECCOMP
from grt_trust.os.memory_files import memory_file

ARCHITECTURE = ARCHITECTURES.get(os.uname().machine)
KERNEL_OFFERS = {
    "not-dumpable": True,
    "no-new-privileges": True,
    "landlock": landlock.version() > 0,
    # With no filter to read, a kernel that has filters answers EFAULT.
    "seccomp": ARCHITECTURE is not None
    and ctypes.CDLL(None, use_errno=True).syscall(SECCOMP[ARCHITECTURE.column], 1, 0, None) < 0
    and ctypes.get_errno() == errno.EFAULT,
}
OFFERED = tuple(name for name in MECHANISMS if KERNEL_OFFERS[name])
ROLES = ("tee", "worker")

CHILD = """
import ctypes, mmap, os, resource, socket, struct, sys, threading
from pathlib import Path
from grt_trust.os import confinement
from grt_trust.os.confinement.linux import prctl, syscall
role, home, before, attempt = sys.argv[1:]
exec(before)
active = getattr(confinement, "confine_" + role)(Path(home)) if role != "free" else ()
result = "done"
try:
    exec(attempt)
except PermissionError:
    result = "denied"
print(repr(result), flush=True)
os._exit(0)
"""


def needs(*mechanisms):
    missing = [name for name in mechanisms if name not in OFFERED]
    return pytest.mark.skipif(bool(missing), reason=f"this kernel offers no {' or '.join(missing)}")


@pytest.fixture
def outcome(tmp_path):
    """Gives "done", "denied", or what the attempt put in `result`. It runs in the user's folder."""
    (tmp_path / "grt").mkdir()
    for name in ("grt/secret", "diary"):
        (tmp_path / name).write_text("private")

    def run(role, attempt, before="", fds=(), home=tmp_path / "grt", **env):
        code = map(textwrap.dedent, (before, attempt))
        done = subprocess.run(
            [sys.executable, "-P", "-c", CHILD, role, home, *code],
            cwd=tmp_path,
            env=os.environ | {"HOME": str(tmp_path)} | env,
            pass_fds=fds,
            capture_output=True,
            text=True,
        )
        assert (done.returncode, done.stderr) == (0, "")
        return ast.literal_eval(done.stdout)

    return run


def assert_only_the_free_may(outcome, attempt, roles=ROLES, **options):
    for role in roles:
        assert outcome(role, attempt, **options) == "denied", role
    assert outcome("free", attempt, **options) == "done"


@pytest.mark.parametrize("role", ROLES)
def test_all_that_the_kernel_offers_is_active(outcome, role):
    assert outcome(role, "result = active") == OFFERED


@needs("seccomp")
@pytest.mark.parametrize("kind", ["AF_INET, socket.SOCK_DGRAM", "AF_UNIX"])
def test_no_socket_can_be_opened(outcome, kind):
    assert_only_the_free_may(outcome, f"socket.socket(socket.{kind}).close()")


@needs("seccomp")
def test_a_socket_from_before_cannot_be_connected(outcome):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        attempt = f"early.connect({listener.getsockname()})"
        assert_only_the_free_may(outcome, attempt, before="early = socket.socket()")


@needs("seccomp")
def test_no_program_can_be_run(outcome):
    assert_only_the_free_may(
        outcome, """os.execv(sys.executable, [sys.executable, "-c", "print('\\"done\\"')"])"""
    )


@needs("seccomp")
@pytest.mark.parametrize(
    "attempt",
    ["os.waitpid(os.fork() or os._exit(0), 0)", "pair = socket.socketpair()"],
    ids=["fork", "socket-pair"],
)
def test_the_tee_cannot_fork_or_pair_sockets_as_a_worker_can(outcome, attempt):
    assert_only_the_free_may(outcome, attempt, roles=["tee"])
    assert outcome("worker", attempt) == "done"


@needs("seccomp")
def test_the_tee_cannot_signal_another_process(outcome):
    assert_only_the_free_may(outcome, "os.kill(os.getppid(), 0)", roles=["tee"])


@needs("landlock")
@pytest.mark.parametrize("attempt", ["Path('grt/secret').read_text()", "os.listdir('grt')"])
def test_the_home_cannot_be_read(outcome, attempt):
    assert_only_the_free_may(outcome, attempt)


@needs("landlock")
def test_the_users_files_cannot_be_read_even_on_the_search_paths(outcome, tmp_path):
    paths = {
        name: os.pathsep.join(filter(None, (os.environ.get(name), str(tmp_path))))
        for name in ("PYTHONPATH", "LD_LIBRARY_PATH")
    }
    assert_only_the_free_may(outcome, "Path('diary').read_text()", **paths)


@pytest.mark.skipif(not {"landlock", "seccomp"} & {*OFFERED}, reason="this kernel has no Landlock or seccomp")
@pytest.mark.parametrize(
    "attempt",
    ["Path('new').touch()", "Path('diary').write_text('')", "os.unlink('diary')", "os.mkdir('new')"],
)
def test_nothing_can_be_written(outcome, attempt):
    assert_only_the_free_may(outcome, attempt)


@pytest.fixture
def as_a_user(outcome):
    """Code that gives up root, who may read any process. It undoes the side effect of not being dumpable."""
    if os.geteuid():
        return ""
    code = "os.setgroups([]), os.setgid(65534), os.setuid(65534), prctl(4, 1)"
    if outcome("free", f"try: {code}\nexcept OSError: result = 'denied'") != "done":
        pytest.skip("root cannot become another user here")
    return code


START_A_PEER = """
(wait, go), (verdict, report), target = os.pipe(), os.pipe(), os.getpid()
if not os.fork():
    os.close(go), os.read(wait, 1)
    try:
        Path(f"/proc/{target}/environ").read_bytes()  # guarded as its memory is, but Yama leaves it open
        os.write(report, b"done")
    except PermissionError:
        os.write(report, b"denied")
    os._exit(0)
os.close(report)
"""


def test_another_process_of_the_user_cannot_look_inside(outcome, as_a_user):
    let_it_look = "os.write(go, b'!'); result = os.read(verdict, 9).decode()"
    assert_only_the_free_may(outcome, let_it_look, before=as_a_user + START_A_PEER)


@needs("seccomp")
def test_it_cannot_become_dumpable_again(outcome):
    assert_only_the_free_may(outcome, "prctl(4, 1)")


def test_it_leaves_no_core_file_and_gains_no_privileges(outcome):
    attempt = "result = resource.getrlimit(resource.RLIMIT_CORE), prctl(3), prctl(39)"
    assert outcome("tee", attempt) == ((0, 0), 0, 1)
    assert outcome("free", "result = prctl(3)") == 1


def test_numpy_and_its_threads_work_afterwards(outcome):
    attempt = """
    import numpy as np
    sums = []
    multiply = lambda: sums.append(float((np.ones((512, 512)) @ np.ones((512, 512))).sum()))
    thread = threading.Thread(target=multiply)
    thread.start(), multiply(), thread.join()
    result = sums
    """
    assert outcome("tee", attempt, OPENBLAS_NUM_THREADS="2") == [512.0**3] * 2


@needs("landlock", "seccomp")
@pytest.mark.parametrize("attempt", ["Path('diary').read_text", "socket.socket"])
def test_a_later_thread_is_confined_too(outcome, attempt):
    in_a_thread = f"""
    from concurrent.futures import ThreadPoolExecutor
    kept = ThreadPoolExecutor().submit({attempt}).result()
    """
    assert_only_the_free_may(outcome, in_a_thread, roles=["tee"])


def test_tls_works_afterwards(outcome):
    attempt = """
    import contextlib, datetime, ssl
    from cryptography import x509
    from cryptography.hazmat.primitives import serialization as s
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
    key, name = Ed25519PrivateKey.generate(), x509.Name.from_rfc4514_string("CN=peer")
    dates = datetime.datetime(2000, 1, 1), datetime.datetime(9999, 1, 1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, *dates)
    pem = builder.sign(key, None).public_bytes(s.Encoding.PEM)
    from grt_trust.os.memory_files import memory_file
    fd = memory_file("identity")
    os.write(fd, key.private_bytes(s.Encoding.PEM, s.PrivateFormat.PKCS8, s.NoEncryption()) + pem)
    serving, calling = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    serving.load_cert_chain(f"/proc/self/fd/{fd}")
    calling.load_verify_locations(cadata=pem.decode())
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    server = serving.wrap_bio(up, down, server_side=True)
    client = calling.wrap_bio(down, up, server_hostname="peer")
    for end in (client, server) * 2:
        with contextlib.suppress(ssl.SSLWantReadError):
            end.do_handshake()
    client.write(b"hello")
    result = server.read(), server.version()
    """
    assert outcome("tee", attempt) == (b"hello", "TLSv1.3")


NATIVE = """
#define _GNU_SOURCE
#include <errno.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

static int woken;

static void *wake(void *shared)
{
	*(char *)shared = 'x';
	__atomic_store_n(&woken, 1, __ATOMIC_SEQ_CST);
	syscall(SYS_futex, &woken, FUTEX_WAKE_PRIVATE, 1);
	return NULL;
}

/* The line that failed, or 0. */
int work(int fd)
{
	pthread_t thread;
	cpu_set_t cores;
	char *shared = mmap(NULL, 1, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	char *large = mmap(NULL, 4 << 20, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	if (shared == MAP_FAILED || large == MAP_FAILED) return __LINE__;
	if (madvise(large, 4 << 20, MADV_HUGEPAGE) && errno != EINVAL) return __LINE__;
	if (sched_yield() || sched_getaffinity(0, sizeof cores, &cores)) return __LINE__;
	if (pthread_create(&thread, NULL, wake, shared)) return __LINE__;
	while (!__atomic_load_n(&woken, __ATOMIC_SEQ_CST))
		if (syscall(SYS_futex, &woken, FUTEX_WAIT_PRIVATE, 0, NULL) && errno != EAGAIN) return __LINE__;
	return pthread_join(thread, NULL) ? __LINE__ : 0;
}
"""


def test_an_inherited_c_library_can_start_threads_and_map_inherited_memory(outcome, tmp_path, as_a_user):
    compiler, library = shlex.split(os.environ.get("CC") or "cc"), tmp_path / "work.so"
    command = [*compiler, "-shared", "-fPIC", "-pthread", "-xc", "-", "-o", library]
    subprocess.run(command, input=NATIVE, text=True, check=True)
    with (
        os.fdopen(memory_file("code"), "wb", 0) as code,
        os.fdopen(memory_file("window"), "r+b", 0) as window,
    ):
        code.write(library.read_bytes())
        window.truncate(1)
        attempt = f"result = ctypes.CDLL('/proc/self/fd/{code.fileno()}').work({window.fileno()})"
        assert outcome("tee", attempt, as_a_user, fds=(code.fileno(), window.fileno())) == 0
        assert window.read() == b"x"


def kernel_that_answers(number, error):
    """Code for a filter that answers one system call itself. With no error, the call claims success."""
    return f"""
    ops = [(0x20, 0, 0, 0), (0x15, 0, 1, {number}), (6, 0, 0, 0x5_0000 | {error}), (6, 0, 0, 0x7FFF_0000)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("=HBBI", *op) for op in ops))
    prctl(38, 1), prctl(22, 2, struct.pack("HP", len(ops), ctypes.addressof(code)))
    """


def offered_but(*missing):
    return tuple(name for name in OFFERED if name not in missing)


@needs("landlock", "seccomp")
@pytest.mark.parametrize(("number", "error"), [(444, errno.ENOSYS), (446, 0)], ids=["absent", "idle"])
def test_landlock_that_does_not_hold_is_not_reported(outcome, number, error):
    attempt = "result = active, Path('diary').read_text()"
    assert outcome("tee", attempt, kernel_that_answers(number, error)) == (offered_but("landlock"), "private")


@needs("seccomp")
@pytest.mark.parametrize("error", [errno.ENOSYS, 0], ids=["absent", "idle"])
def test_seccomp_that_does_not_hold_is_not_reported(outcome, error):
    kernel = kernel_that_answers(SECCOMP[ARCHITECTURE.column], error)
    assert outcome("tee", "socket.socket().close(); result = active", kernel) == offered_but("seccomp")


@needs("seccomp")
def test_a_refused_prctl_is_not_reported(outcome):
    kernel = kernel_that_answers(CONDITIONAL["prctl"][ARCHITECTURE.column], errno.EINVAL)
    assert outcome("tee", "result = active", kernel) == offered_but("not-dumpable", "no-new-privileges")


@needs("landlock")
def test_landlock_is_not_reported_if_an_earlier_thread_escapes_it(outcome):
    thread = "threading.Thread(target=threading.Event().wait).start()"
    assert outcome("tee", "result = active", thread) == offered_but("landlock")


@needs("landlock")
def test_landlock_is_not_reported_if_the_home_stays_readable(outcome):
    assert outcome("tee", "result = active", home=Path(os.__file__).parent) == offered_but("landlock")
