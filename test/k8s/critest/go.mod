// critest has a module of its own, to keep its dependencies out of the project's.
module github.com/ib-cni/ib-cni/test/k8s/critest

go 1.27.5

require sigs.k8s.io/cri-tools v1.38.0
