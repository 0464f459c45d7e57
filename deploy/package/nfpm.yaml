# scripts/packages sets the variables and fills .cache/package.
name: ib-cni
version: ${VERSION}
version_schema: none
arch: ${ARCH}
section: net
maintainer: The ib-cni authors <ib-cni@users.noreply.github.com>
homepage: https://github.com/ib-cni/ib-cni
license: Apache-2.0 AND (BSD-2-Clause OR GPL-2.0-only)
description: |
  Containers on InfiniBand partitions
  A CNI plugin, and a node agent that runs IPoIB in user space.
contents:
  - {src: .cache/package/ib-agent, dst: /usr/bin/ib-agent}
  - {src: .cache/package/ib-fabric, dst: /usr/bin/ib-fabric}
  - {src: .cache/package/ib-cni, dst: /usr/lib/cni/ib-cni}
  - {src: deploy/package/ib-agent.service, dst: /usr/lib/systemd/system/ib-agent.service}
  - {src: deploy/package/ib-agent.default, dst: /etc/default/ib-agent, type: config|noreplace}
  - {src: deploy/package/storage.conflist, dst: /usr/share/ib-cni/storage.conflist}
  - {src: .cache/package/bash, dst: /usr/share/bash-completion/completions/ib-agent}
  - {src: .cache/package/fish, dst: /usr/share/fish/vendor_completions.d/ib-agent.fish}
  - {src: .cache/package/zsh, dst: /usr/share/zsh/vendor-completions/_ib-agent, packager: deb}
  - {src: .cache/package/zsh, dst: /usr/share/zsh/site-functions/_ib-agent, packager: rpm}
  - {src: docs/*.md, dst: /usr/share/doc/ib-cni/}
  - {src: LICENSE, dst: /usr/share/doc/ib-cni/copyright}
umask: 0o022
scripts:
  postinstall: deploy/package/postinstall
  preremove: deploy/package/preremove
overrides:
  deb:
    depends: ["libc6 (>= ${GLIBC})", libibverbs1, ibverbs-providers, libibumad3, librdmacm1]
  rpm:
    depends: ["glibc >= ${GLIBC}", libibverbs, libibumad, librdmacm]
