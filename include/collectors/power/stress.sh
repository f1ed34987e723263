# Starts and stops the stresses of a power run, in an image that needs no more than a shell.
#   wait                      keeps the pod alive, as its main process
#   start FOLDER COMMAND...   starts COMMAND in the background, unless FOLDER exists already
#   look FOLDER               prints running, stopped STATUS or ended STATUS, and then its output
#   stop FOLDER               stops the command, and then prints the same as look

look() {
    if [ ! -s status ]; then
        echo running
    elif [ -e stopped ]; then
        echo "stopped $(cat status)"
    else
        echo "ended $(cat status)"
    fi
    cat output 2>/dev/null
}

action=$1
folder=$2
case $action in
wait)
    trap 'exit 143' TERM
    sleep 2147483647 &
    wait
    ;;
start)
    shift 2
    mkdir "$folder" && cd "$folder" || exit
    (
        "$@" >output 2>&1 &
        echo $! >pid
        wait $!
        echo $? >status
    ) </dev/null >/dev/null 2>&1 &
    ;;
look)
    cd "$folder" && look
    ;;
stop)
    cd "$folder" || exit
    [ -s status ] || { kill -TERM "$(cat pid)" && : >stopped; }
    tries=200
    while [ ! -s status ] && [ $((tries -= 1)) -gt 0 ]; do
        sleep 0.1
    done
    look
    ;;
esac
