# Runs a probe's steps and prints their sectioned log. Tools' images seldom have Python, so this
# needs only a POSIX shell, date, head and sleep. No argument is ever read as shell text.
#
#   run FOLDER PROGRAMS SETTINGS LIMIT_S ROUNDS PAUSE_S TIMING [PHASE HEADING COUNT WORD...]...
#   stop FOLDER       ends the run that works in FOLDER. Its steps of the phase `last` still run
#   listening PORT    succeeds once a worker's server is up, without connecting to it

MAX_BYTES=4194304
GRACE_S=3
LAST_STEPS_LIMIT_S=20

# mark KIND TEXT: prints a marker line with the current time.
mark() {
    printf 'COTENANT %s %s %s\n' "$1" "$(date -u "$time_format")" "$2"
}

# quote PREFIX FILE: prints a tool's output with a prefix on every line, so that no line can pass
# for a marker.
quote() {
    [ -s "$folder/$2" ] || return 0
    { head -c "$MAX_BYTES" && head -c 1 >"$folder/rest"; } <"$folder/$2" |
        while IFS= read -r line || [ -n "$line" ]; do
            printf '%s %s\n' "$1" "$line"
        done
    [ -s "$folder/rest" ] && mark TRUNCATED "$2"
}

# after SECONDS COMMAND...: runs COMMAND in the background after a delay. Killing $! cancels it.
after() {
    (
        trap '[ "$sleeper" ] && kill "$sleeper"; exit' TERM
        sleeper=
        sleep "$1" &
        sleeper=$!
        shift
        wait "$sleeper" && "$@"
    ) >/dev/null 2>&1 &
}

signal_tool() {
    kill -s "$1" -- "-$tool" 2>/dev/null || kill -s "$1" "$tool" 2>/dev/null
}

end_tool() {
    [ "$tool" ] && [ -z "$killer" ] || return 0
    signal_tool TERM
    after "$GRACE_S" signal_tool KILL
    killer=$!
}

on_stop() {
    [ "$phase" = last ] && return
    interrupted=${interrupted:-stopped}
    end_tool
}

on_limit() {
    interrupted=${interrupted:-timed_out}
    end_tool
}

# launch COUNT WORD...: runs the first COUNT words, and sets $code and $ending.
launch() {
    : >"$folder/stdout"
    : >"$folder/stderr"
    (
        wanted=$1
        shift
        left=$#
        while [ "$left" -gt 0 ]; do
            [ "$wanted" -gt 0 ] && set -- "$@" "$1"
            shift
            wanted=$((wanted - 1)) left=$((left - 1))
        done
        # In a session of its own, the tool's children end with it.
        command -v setsid >/dev/null && exec setsid -- "$@"
        exec "$@"
    ) >>"$folder/stdout" 2>>"$folder/stderr" </dev/null &
    tool=$!
    [ "$interrupted" ] && end_tool
    # A trapped signal ends the wait, but not the tool.
    while :; do
        wait "$tool" 2>/dev/null
        code=$?
        kill -0 "$tool" 2>/dev/null || break
    done
    ending=exited
    if [ "$killer" ]; then
        ending=$interrupted
        kill "$killer" 2>/dev/null
        kill -s KILL -- "-$tool" 2>/dev/null
    fi
    tool= killer=
}

# Sets $cpu_times to the CPU time of all children so far. It goes through a file, because in a
# subshell `times` would start from zero.
note_cpu_times() {
    times >"$folder/times"
    { read -r _ && read -r cpu_times; } <"$folder/times"
}

# run_step HEADING COUNT WORD...: runs one step, and prints its section of the log.
run_step() {
    mark SECTION "$1"
    shift
    [ "$timing" = 1 ] && note_cpu_times && earlier_times=$cpu_times
    launch "$@"
    # The tool's output is printed once it has ended, so that printing takes nothing from it.
    finished=$(date -u "$time_format")
    [ "$timing" = 1 ] && note_cpu_times && mark TIMES "$earlier_times $cpu_times"
    quote '|' stdout
    quote '!' stderr
    printf 'COTENANT EXIT %s %s %s\n' "$finished" "$code" "$ending"
    [ "$ending" = exited ] && [ "$status" = 0 ] && status=$code
}

may_go_on() {
    [ -z "$interrupted" ] && { [ "$status" = 0 ] || [ "$phase" = last ]; }
}

run_phase() {
    phase=$1
    shift
    while [ $# -gt 0 ] && may_go_on; do
        step_phase=$1
        shift
        [ "$step_phase" = "$phase" ] && run_step "$@"
        shift $(($2 + 2))
    done
}

repeat_rounds() {
    round=0
    while may_go_on; do
        began=$(date +%s)
        run_phase repeated "$@"
        round=$((round + 1))
        [ "$round" = "$rounds" ] && break
        rest=$pause_s
        # A step that returns at once must not spin beside the tenants.
        [ "$rest" = 0 ] && [ "$(date +%s)" = "$began" ] && rest=1
        [ "$rest" != 0 ] && may_go_on && launch 2 sleep "$rest"
    done
}

run() {
    folder=$1 settings=$3 limit_s=$4 rounds=$5 pause_s=$6 timing=$7
    [ "$2" ] && PATH=$2:$PATH
    shift 7
    # Tools must print numbers and times alike everywhere.
    export PATH LC_ALL=C
    status=0 phase= tool= killer= interrupted=
    case $(date +%N) in
    '' | *[!0-9]*) time_format=+%Y-%m-%dT%H:%M:%SZ ;;
    *) time_format=+%Y-%m-%dT%H:%M:%S.%NZ ;;
    esac
    trap on_stop TERM INT
    trap on_limit ALRM
    mark SETTINGS "$settings"
    cd "$folder" && echo $$ >runner.pid || exit 125
    [ -e stop ] && interrupted=stopped

    after "$limit_s" kill -s ALRM $$
    timer=$!
    run_phase once "$@"
    [ "$rounds" != 0 ] && repeat_rounds "$@"
    phase=last
    kill "$timer" 2>/dev/null

    outcome=${interrupted:-finished} interrupted=
    after "$LAST_STEPS_LIMIT_S" kill -s ALRM $$
    timer=$!
    run_phase last "$@"
    kill "$timer" 2>/dev/null

    outcome=${interrupted:-$outcome}
    [ "$outcome" = timed_out ] && [ "$status" = 0 ] && status=124
    : >runner.pid
    mark END "$status $outcome"
    exit "$status"
}

stop() {
    : >"$1/stop"
    [ -s "$1/runner.pid" ] || return 0
    read -r runner <"$1/runner.pid"
    kill "$runner"
}

listening() {
    port=$(printf '%04X' "$1")
    for table in /proc/net/tcp /proc/net/tcp6; do
        [ -r "$table" ] || continue
        while read -r _ address _ state _; do
            [ "${address##*:} $state" = "$port 0A" ] && return 0
        done <"$table"
    done
    return 1
}

case $1 in
run | stop | listening) "$@" ;;
*) exit 125 ;;
esac
