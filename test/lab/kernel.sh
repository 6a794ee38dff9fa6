# shellcheck shell=bash
# Debian's kernel for the virtual machine, and the initrd that starts it.

kernel=$cache/kernel
boot_modules=(virtio_pci virtio_net 9pnet_virtio 9p overlay)

kernel_unpacked() { [[ -e $kernel/vmlinuz ]]; }

# The kernel is unpacked and not installed, which spares its scripts and the drivers of real hardware.
unpack_kernel() {
  local package
  package=$(in_root apt-cache depends linux-image-amd64 | awk '/Depends: linux-image/ {print $2}')
  in_root env -C /tmp apt-get -o Acquire::Retries=3 download "$package"
  rm -rf "$root/tmp/kernel" "$kernel"
  mkdir "$root/tmp/kernel"
  dpkg-deb --fsys-tarfile "$root/tmp/$package"_*.deb | tar -x -C "$root/tmp/kernel" --exclude='*/kernel/sound' \
    --exclude='*/kernel/drivers/net/*/*' \
    --exclude='*/kernel/drivers/'{gpu,media,scsi,usb,iio,infiniband,staging,hwmon,input,hid,comedi,platform}
  rm "$root/tmp/$package"_*.deb
  ln -s usr/lib "$root/tmp/kernel/lib"
  in_root depmod -b /tmp/kernel "${package#linux-image-}"
  mv "$root/tmp/kernel/boot/"vmlinuz-* "$root/tmp/kernel/vmlinuz"
  mv -T "$root/tmp/kernel" "$kernel"
}

# pack_initrd FOLDER FUNCTION ARGUMENT...: prints an initrd made there, which ends in the function.
pack_initrd() (
  local module n=10
  mkdir -p "$1"/{bin,dev,lower,upper,new,modules}
  cd "$1" || exit
  cp "$(command -v busybox)" bin/
  ldd bin/busybox | grep -o '/[^ ]*' | xargs cp -L --parents -t .
  modprobe -d "$kernel" -S "$(ls "$kernel/lib/modules")" -a --show-depends "${boot_modules[@]}" |
    awk '$1 == "insmod" && !seen[$2]++ {print $2}' |
    while read -r module; do
      n=$((n + 1))
      xz -dcf "$module" >"modules/$n.ko"
    done
  printf '#!/bin/busybox sh\n%s\nmount_root\n%s\n' "$(declare -f mount_root "$2")" "$(printf '%q ' "${@:2}")" >init
  chmod +x init
  find . | cpio --quiet -o -H newc
)

# mount_root: shows the share "root" at /new. What is written there is lost.
mount_root() {
  set -e
  /bin/busybox --install -s /bin
  for module in /modules/*; do insmod "$module"; done
  mount -t 9p -o ro,cache=loose,msize=512000 root /lower
  mount -t tmpfs tmpfs /upper
  mkdir /upper/files /upper/work
  mount -t overlay -o lowerdir=/lower,upperdir=/upper/files,workdir=/upper/work overlay /new
}

# first_process KERNEL LAB_DIR: shows the lab's files at their own paths, and keeps the logs.
first_process() {
  mount -t devtmpfs devtmpfs /new/dev
  ln -s /proc/self/fd /new/dev/fd
  mount -t proc proc /new/proc
  mount -t sysfs sysfs /new/sys
  mount -t tmpfs -o mode=755 tmpfs /new/run
  touch /new/run/sealed-lab
  mkdir -p /new/usr/lib/modules
  mount --bind "/new$1/usr/lib/modules" /new/usr/lib/modules
  mount -t tmpfs tmpfs "/new$2/pid"
  mount -t 9p log "/new$2/log"
  exec switch_root /new /usr/bin/tini -- /bin/bash "$2/vm/job"
}
