# Usage: trace LOG COMMAND...
# Runs the command, and appends the file system calls of its whole process tree to LOG.
# The lines above this one set `tracer`, which is empty where tracing is unavailable, and `calls`.
log=$1
shift
# An outer trace already covers a nested command. A link's inputs are traced only until recorded.
[[ $MLBUILD_TRACED || -e $log.recorded ]] && exec "$@"
[[ -e $log.start ]] || : >"$log.start"
[[ $tracer ]] || exec "$@"

export MLBUILD_TRACED=1
exec 6>&1
# The cd puts the working directory in the log.
exec 7< <(exec "$tracer" -f --seccomp-bpf -qq -y -A -o "$log" -e signal=none -e verbose=none \
    -e "trace=$calls" sh -c 'cd "$PWD" && "$@" 7>&-; echo $? >&7' sh "$@" 7>&1 >&6 6>&-)
tracer_pid=$!
read -r status <&7
# The tracer exits after its last process. Stop any daemon, whose later writes nobody would record.
until read -r -t 1 <&7; (($? <= 128)); do
    for path in $(grep -ls "^TracerPid:.$tracer_pid\$" /proc/[0-9]*/status); do
        kill -KILL "${path//[!0-9]/}" 2>/dev/null
    done
done
wait "$tracer_pid" 2>/dev/null # so that its CPU time is accounted
echo "0 exit(${status:-1}) = 0" >>"$log"
exit "${status:-1}"
