"""No command waits for a lock in silence."""

import threading

import filelock

from trainready.core import storage


def test_a_wait_is_announced_and_ends_when_the_lock_is_free(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "QUIET_SECONDS", 0.01)
    path, said = tmp_path / "lock", []
    other = filelock.FileLock(path, thread_local=False)
    # In another thread, since filelock refuses to wait for a lock that its own thread took.
    taker = threading.Thread(target=other.acquire)
    taker.start()
    taker.join()

    def say(text):
        said.append(text)
        threading.Timer(0.05, other.release).start()

    with storage.locked(path, say, "converting my-run"):
        assert not other.is_locked
    with storage.locked(path, said.append, "converting my-run"):
        assert storage.is_locked(path)
    assert said == ["Waiting for another trainready, which is converting my-run"]
    assert not storage.is_locked(path)
