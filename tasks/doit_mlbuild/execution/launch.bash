#!/usr/bin/env bash
# Runs one compiler or linker command when the job scheduler admits it, or immediately if there is
# no scheduler. When invoked as launch-ccache, it runs the command through ccache.
# ccache does not know nvcc's long depfile options, and would not restore the depfile on a hit.
if [[ $* == *--generate-*dependencies-with-compile* ]]; then
    for argument; do
        shift
        case $argument in
            --generate-dependencies-with-compile) set -- "$@" -MD ;;
            --generate-nonsystem-dependencies-with-compile) set -- "$@" -MMD ;;
            --generate-dependency-targets) set -- "$@" -MP ;;
            --dependency-output) set -- "$@" -MF ;;
            --dependency-output=*) set -- "$@" -MF "${argument#*=}" ;;
            --dependency-target-name) set -- "$@" -MT ;;
            --dependency-target-name=*) set -- "$@" -MT "${argument#*=}" ;;
            *) set -- "$@" "$argument" ;;
        esac
    done
fi
# ccache cannot cache C++ modules, but CMake's scan shows which files neither import nor define one.
if [[ $* =~ (-fmodule-mapper=|@)([^ ]+)\.modmap && -f ${BASH_REMATCH[2]}.ddi ]]; then
    map_option=${BASH_REMATCH[0]} scan=$(<"${BASH_REMATCH[2]}.ddi") remaining=()
    if [[ $scan != *logical-name* ]]; then
        for argument; do
            if [[ $argument == "$map_option" && ${remaining[-1]} == -fmodules* ]]; then
                # The option's only other effect is this macro.
                value=$("$1" "${remaining[-1]}" -E -P -xc++ - <<<__cpp_modules 2>/dev/null)
                remaining[-1]=-D__cpp_modules=${value//[[:space:]]/}
            fi
            [[ $argument == "$map_option" || $argument == -fdeps-format=* ]] || remaining+=("$argument")
        done
        ((${#remaining[@]} < $#)) && exec "$0" "${remaining[@]}" # the scheduler reads the command line
    fi
fi
# Neither ccache nor distcc knows of the module files that such a command reads and writes.
[[ " $* " =~ \ (-fmodules|-fmodule-|-fprebuilt-module|--precompile) ]] && uses_modules=1 || uses_modules=
# ccache hashes -march=native as text.
[[ $* == *=native* ]] && export CCACHE_NAMESPACE+=$MLBUILD_CPU
command=("$@") scheduler_pipe=$MLBUILD_SCHEDULER
[[ $0 == *-ccache && ! $uses_modules ]] && command=(ccache "$@")
# A cache miss on a precompiled header causes a miss on every file that uses it. ccache misses if
# the previous output exists, which it hashes as an input, or if the headers' mtimes changed, which
# it ignores only when the compiler type is GCC.
[[ $* == *.[gp]ch\ * ]] && for ((n = 1; n < $#; n++)); do
    output=${@:n+1:1}
    [[ ${!n} == -o && $output == *.[gp]ch ]] && rm -f -- "$output"
    [[ ${!n} == -o && $output == *.gch ]] && export CCACHE_COMPILERTYPE=gcc
done
unset MLBUILD_SCHEDULER # a nested job would deadlock waiting for this job's slot
# A command that reads stdin cannot be retried, so it bypasses the scheduler.
[[ -p $scheduler_pipe && " $* " != *" - "* ]] || CCACHE_NODIRECT=1 exec "${command[@]}"

stderr_file=$MLBUILD_STDERR_DIR/$$
exec 8>"$scheduler_pipe" 9<> <(:)
echo "request $$" >&8
search_path=$OBJCPLUS_INCLUDE_PATH
while read -r reply include_digest wrapper <&9 && [[ $reply != finish ]]; do
    # ccache hashes this variable in direct mode, which would otherwise miss a newly found header.
    [[ $include_digest ]] && export OBJCPLUS_INCLUDE_PATH=$search_path/$include_digest
    [[ $include_digest ]] || export CCACHE_NODIRECT=1
    {
        (
            echo 1000 >/proc/self/oom_score_adj # the OOM killer must select this, not Ninja or doit
            [[ $reply == distribute && $0 == *-ccache ]] && export CCACHE_PREFIX='${MLBUILD_DISTCC}'
            [[ $reply == distribute && $0 != *-ccache && ! $uses_modules ]] && command=("$MLBUILD_DISTCC" "$@")
            # A ccache hit would hide a tracer's reads, and a precompiler's object is not shared.
            [[ $wrapper ]] && exec $wrapper "$@"
            exec "${command[@]}"
        )
    } 2>"$stderr_file" 8>&- 9>&-
    status=$?
    echo "done $$ $status" >&8
done
[[ -s $stderr_file ]] && cat "$stderr_file" >&2

# ccache stores an object under the wrong hash if a source is modified during compilation. So an
# object is uploaded to remote storage only if a second lookup, which cannot compile, is a hit.
if [[ $status == 0 && ! $wrapper$uses_modules && $MLBUILD_SHARE && $0 == *-ccache ]]; then
    CCACHE_REMOTE_STORAGE=$MLBUILD_SHARE CCACHE_RESHARE=1 CCACHE_PREFIX=false \
        CCACHE_STATSLOG=$MLBUILD_STDERR_DIR/shared ccache "$@" &>/dev/null
fi
exit "${status:-1}"
