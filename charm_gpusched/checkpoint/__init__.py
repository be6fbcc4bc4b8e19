"""Saves results as they arrive, so that a rerun computes only what is missing.

store.py is the entry for calls, and reading.py for other processes. A directory holds:

    checkpoint-format.json        {"format": 2}
    .live/RUN.WRITER-shared       a lease (base/lease.py), while a call has the directory open
    .claims/RUN.WRITER-shared     the items that this lease's run works on; see claim_log.py
    train/                        the function's name
      accepted-DIGEST             the user accepts the changes with this digest
      .FINGERPRINT                the name of the folder that a changed call has taken over
      2f039be05e84362b/           the call's first fingerprint, or its `checkpoint_version`
        variant.json              that label, the Python version, a digest of each part of the
                                  fingerprint, and after an accepted change the new fingerprint
        dependencies.json         a digest of each global, field, class and module; may be missing
        accepted-inputs.json      accepted changes of variables and files; files that tasks write
        memmaps/DIGEST            the state of a writable memmap; see memmaps.py
        RUN.WRITER.results        the records of one writer; see segments.py
        runs/RUN                  the fingerprint with which each run opened this folder
        tasks/DIGEST-OCCURRENCE/  `context().directory`

A name that is not a plain file name is shortened, and gets `+` and a digest. A JSON file that is
empty or all zeros, as after a power cut, counts as missing.

Format 1 has no trailers (changes/inputs.py), keeps the digests of items' classes in `classes/`, and
knows an object by all its fields and a memmap by its content. Such a directory keeps its number.
Every release must read the samples in tests/data.
"""
