package cluster

// The images that every node has. No registry could serve these names.
const (
	Busybox = "cluster.invalid/busybox:1"
	// WebServer answers HTTP on port 80 with its host name.
	WebServer = "cluster.invalid/web:1"
	pause     = "cluster.invalid/pause:1"
)

// makeImages packs Debian's static busybox, once for each command.
func (c *Cluster) makeImages() error {
	return script(`cd "$1" && mkdir -p busybox/root/{bin,etc,tmp} && cd busybox
		cp /bin/busybox root/bin/
		for applet in $(/bin/busybox --list | grep -vx busybox); do ln -s busybox "root/bin/$applet"; done
		tar -C root -cf layer.tar .
		layer=$(sha256sum layer.tar | cut -d ' ' -f 1)
		image() {
			printf '{"architecture":"%s","os":"linux","config":{"Env":["PATH=/bin"],"Cmd":%s},"rootfs":{"type":"layers","diff_ids":["sha256:%s"]}}' \
				"$(dpkg --print-architecture)" "$3" "$layer" >"$1.json"
			printf '{"Config":"%s.json","RepoTags":["%s"],"Layers":["layer.tar"]}' "$1" "$2"
		}
		echo "[$(image shell "$2" '["sh"]'),
			$(image web "$3" '["sh","-c","hostname >/tmp/index.html; exec httpd -f -h /tmp"]'),
			$(image pause "$4" '["sleep","2147483647"]')]" >manifest.json
		tar -cf ../busybox.tar ./*.json layer.tar`, c.Dir, Busybox, WebServer, pause)
}
