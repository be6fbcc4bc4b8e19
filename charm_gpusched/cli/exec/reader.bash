# The shell in which `exec` reads a command file. script.py is the other end of its two pipes.
# It evaluates the lines that set it up, and reports its state, which commands then start from.

# Bash lets nobody set BASH_SOURCE, so the file's uses of it are renamed.
_gpusched_in=$1 _gpusched_out=$2 _gpusched_BASH_SOURCE=("$0")
set --
exec {BASH_XTRACEFD}>/dev/null

# Send a question, a status and the state, each ended by a NUL, and read the reply.
_gpusched_ask() {
    {
        printf '%s\0' "$1" "$2" "$PWD"
        declare -p
        printf '\0'
        declare -f
        printf '\0'
        alias -p
        printf '\0'
        shift 2
        (($#)) && printf 'set --' && printf ' %q' "$@" && echo
        umask -p
        for _gpusched_limit in c d f l n s t u v; do
            printf 'ulimit -S -%s ' "$_gpusched_limit"
            ulimit -S -"$_gpusched_limit"
        done
        shopt -p
        set +o
        printf '\0'
    } >&"$_gpusched_out"
    IFS= read -r -d '' -u "$_gpusched_in" _gpusched_reply || builtin exit 0
}

_gpusched_check() {
    (($1 == 0)) || _gpusched_ask failed "$1"
}

wait() {
    ((BASHPID == $$)) || { builtin wait "$@"; return; }
    _gpusched_ask wait 0
    return "$_gpusched_reply"
}

# The shell lives on until the commands have ended, as a trap on EXIT may remove what they need.
exit() {
    set -- "${1:-$?}"
    ((BASHPID == $$)) && _gpusched_ask exit "$1"
    builtin exit "$1"
}

while _gpusched_ask next 0 "$@"; do
    # The inner loop catches a stray `break`.
    # shellcheck disable=SC2043
    for _gpusched_once in 1; do eval "$_gpusched_reply"; done
done
