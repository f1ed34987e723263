# Prints what the kernel really grants this container: each thread's cores, and the limits of
# the cgroup that its first process is in. Uses shell built-ins alone, so any image with sh works.

for status in /proc/[0-9]*/task/*/status; do
    # Skip this shell, which was started from outside and is no part of the server.
    case $status in /proc/$$/*) continue ;; esac
    while read -r key value; do
        [ "$key" = Cpus_allowed_list: ] && echo "thread_cores $value"
    done 2>/dev/null <"$status"
done

# show MOUNT PATH FILE...: prints the first line of each of a cgroup's files. A container sees
# either the whole hierarchy or only its own cgroup.
show() {
    folder=$1$2
    [ -d "$folder" ] || folder=$1
    shift 2
    for name; do
        if [ -r "$folder/$name" ]; then
            read -r value <"$folder/$name"
            echo "$name $value"
        fi
    done
}

while IFS=: read -r _ controllers path; do
    case ,$controllers, in
    *,cpu,*) show /sys/fs/cgroup/cpu "$path" cpu.cfs_quota_us cpu.cfs_period_us ;;
    *,memory,*) show /sys/fs/cgroup/memory "$path" memory.limit_in_bytes ;;
    ,,) show /sys/fs/cgroup "$path" cgroup.controllers cpu.max memory.max ;;
    esac
done </proc/1/cgroup

echo end
