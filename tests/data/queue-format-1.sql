-- A queue of format 1, as a reboot has left it: q1 has failed, q2 was running, and q3 waits for q2.
PRAGMA user_version = 1;
CREATE TABLE commands (
    number INTEGER PRIMARY KEY, state TEXT, priority INTEGER, after TEXT, label TEXT,
    run TEXT, task TEXT, reason TEXT, exit_status INTEGER, launch TEXT);
CREATE INDEX by_state ON commands (state);
CREATE TABLE server (run TEXT, gpus TEXT, last_before INTEGER, must_stop INTEGER);

INSERT INTO server VALUES ('261231-050855-0e822cfc6', '', 0, 0);
INSERT INTO commands VALUES (
    1, 'failed', 0, '', 'false', '261231-050855-0e822cfc6', '1.0',
    'CommandError: the command exited with code 1', 1, NULL);
INSERT INTO commands VALUES (
    2, 'submitted', 0, '', 'sh -c ''echo q2 >> ran''', '261231-050855-0e822cfc6', '1.1', NULL, NULL,
    '{"words": ["sh", "-c", "echo q2 >> ran"], "directory": "/home/me", "umask": 18,
      "variables": {"PATH": "/usr/bin:/bin"}, "gpus": null, "gpu_memory": "1G", "cpus": null,
      "memory": null, "timeout": 3600.0, "retries": null}');
INSERT INTO commands VALUES (
    3, 'held', 0, '2', 'sh -c ''echo q3 >> ran''', NULL, NULL, NULL, NULL,
    '{"words": ["sh", "-c", "echo q3 >> ran"], "directory": "/home/me", "umask": 18,
      "variables": {"PATH": "/usr/bin:/bin"}, "gpus": 0.0, "gpu_memory": null, "cpus": null,
      "memory": null, "timeout": null, "retries": 1}');
