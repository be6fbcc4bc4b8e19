# Makes every failure count in the shell of one command. The calls to these helpers are put into
# the command's text by `instrumented` in syntax.py. $1 is a pipe to shell.py.

exec </dev/null
_gpusched_notes=$1 _gpusched_failure=0 _gpusched_jobs=() _gpusched_BASH_SOURCE=("$0")
set --

# Under pipefail, forgive this part of a pipeline a SIGPIPE. $1 is the $? to leave unchanged.
_gpusched_writer() {
    trap '(($? == 141)) && exit 0' EXIT
    trap 'exit 0' PIPE
    return "$1"
}

# Bash's own `wait` forgets the failures of all jobs but the last that it is given.
# shellcheck disable=SC2120  # The command gives it arguments.
wait() {
    local job status=0
    if [[ $* == *[-%]* ]]; then
        _gpusched_jobs=()
        builtin wait "$@"
        return
    fi
    for job in "${!_gpusched_jobs[@]}"; do
        if ((_gpusched_jobs[job] == BASHPID)) && [[ $# == 0 || " $* " == *" $job "* ]]; then
            builtin wait "$job" || status=$? _gpusched_failure=$status
            unset "_gpusched_jobs[job]"
        fi
    done
    builtin wait "$@" || ((status)) || return
    return "$status"
}

# A command that ends its own jobs does not mind how they end.
kill() {
    _gpusched_jobs=()
    builtin kill "$@"
}

disown() { :; }

_gpusched_finish() {
    local status=$?
    echo ended >&"$_gpusched_notes"
    # shellcheck disable=SC2119
    wait || :
    exit $((status ? status : _gpusched_failure))
}
trap '{ _gpusched_finish; } 2>/dev/null' EXIT
