#!/usr/bin/env bash
# Usage: unity LINKER COUNT COMMAND...
# COMMAND names COUNT sources after its -c. Compiles them as one translation unit. If that gives a
# compile error, compiles each half in the same way, and merges the objects with LINKER. Nothing is
# remembered between runs, so the object depends on the sources alone.
linker=$1 count=$2 command=()
shift 2
while (($#)); do
    case $1 in
        -c) sources=("${@:2:count}") && shift "$count" ;;
        -o) object=$2 command+=("$1") ;;
        -MF) depfile=$2 command+=("$1") ;;
        *) command+=("$1") ;;
    esac
    shift
done
options=(-Wfatal-errors) parts=()
# GCC puts ./ before a relative -include, which would show in __FILE__.
[[ ${command[*]} == *@(-ffile-prefix-map|-x cu)* ]] && options+=(-ffile-prefix-map=./..=..)

compile_sources() {
    local includes=() source diagnostics status half=$(($# / 2))
    for source in "${@:1:$#-1}"; do includes+=(-include "$source"); done
    diagnostics=$("${command[@]}" ${includes:+"${options[@]}"} "${includes[@]}" -c "${!#}" 2>&1)
    status=$?
    # A failure of the machine must not change the object, so only an error in the code splits.
    if ((status && half)) && [[ $diagnostics =~ [^$'\n']*[0-9]\)?:\ (fatal\ )?[Ee]rror[^$'\n']* &&
        $diagnostics != *@(No space left|quota exceeded|Input/output error|out of memory)* ]]; then
        splits+="unity: splitting $# sources after: ${BASH_REMATCH[0]}"$'\n'
        compile_sources "${@:1:half}"
        compile_sources "${@:half+1}"
        return
    fi
    [[ $diagnostics ]] && printf '%s\n' "$diagnostics" >&2
    ((status)) && exit "$status"
    (($# == count)) && exit
    parts+=("$object.${#parts[@]}")
    mv "$object" "${parts[-1]}" && rules+=$(<"$depfile")$'\n' || exit
}

trap '((${#parts[@]})) && rm -f "${parts[@]}"' EXIT
compile_sources "${sources[@]}"
printf %s "$splits" >&2
# --unique keeps sections of the same name apart, so that --gc-sections still removes each.
"$linker" -r --unique -o "$object" "${parts[@]}" && printf %s "$rules" >"$depfile"
