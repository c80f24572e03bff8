# Usage: sh packages.sh daemon|image DESTINATION
#
# Packages are unpacked, never installed: none of their scripts runs, no service
# starts, and the machine's package database is left alone.
set -eu
what=$1 destination=$2
work=$destination.work
trap 'rm -rf "$work"' EXIT
rm -rf "$work"
mkdir -p "$work/lists/partial" "$work/debs/partial" "$work/root"
cd "$work"

apt() {
	apt-get -qq -y -o Debug::NoLocking=1 -o APT::Sandbox::User=root -o Dir::State::status=/dev/null \
		-o Dir::State::Lists="$work/lists" -o Dir::Cache="$work" -o Dir::Cache::archives="$work/debs" "$@"
}
unpack() { for deb in debs/*.deb; do dpkg-deb -x "$deb" root; done; }

if [ "$what" = daemon ]; then
	apt update
	(cd debs && apt download docker.io containerd runc libdevmapper1.02.1 libseccomp2)
	unpack
	mv root "$destination"
	exit
fi

micromamba create -q -y -p "$work/mysql" --override-channels -c conda-forge mysql-server=8.4 mysql-client=8.4 &
apt update
apt install --download-only --no-install-recommends postgresql mariadb-server dash coreutils sed grep gzip hostname
# A third of the size is a query compiler and tools that no test runs.
rm -f debs/libllvm* debs/libz3* debs/perl* debs/libperl* debs/locales*
unpack
wait $!

mkdir -p root/opt root/tmp root/usr/local
chmod 1777 root/tmp
mv mysql root/opt/mysql
(cd root && ln -s /usr/lib/postgresql/"$(ls usr/lib/postgresql)"/bin usr/local/bin)
rm -rf root/usr/share/doc root/usr/share/man root/usr/share/locale root/opt/mysql/include root/usr/lib/postgresql/*/lib/bitcode
printf 'root:x:0:0::/:/bin/sh\nnobody:x:65534:65534::/tmp:/bin/sh\n' >root/etc/passwd
printf 'root:x:0:\nnogroup:x:65534:\n' >root/etc/group
tar -C root --mode=a+rX -cf "$destination" .
