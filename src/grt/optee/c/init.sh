#!/bin/busybox sh
# The guest's first process. If the relay ends, so does the machine.
/bin/busybox --install -s /bin
mount -t devtmpfs devtmpfs /dev
mount -t proc proc /proc
insmod /tee.ko && insmod /optee.ko && relay
poweroff -f
