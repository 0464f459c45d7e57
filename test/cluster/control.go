package cluster

import (
	"crypto/rand"
	"errors"
	"fmt"
	"os"

	"k8s.io/client-go/rest"
)

const (
	admin     = "admin"
	serverURL = "https://" + ControlAddress + ":6443"
)

func (c *Cluster) kubeconfig(user string) string { return c.path(user + ".conf") }

// API is the administrator's way to the API server.
func (c *Cluster) API() *rest.Config {
	return &rest.Config{Host: serverURL, BearerToken: c.token, CAFile: c.path("api.crt")}
}

func (c *Cluster) makeCredentials() error {
	faults := []error{script(`cd "$1"
		openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 7 -subj /CN=cluster \
			-keyout api.key -out api.crt -addext "subjectAltName=IP:$2,IP:10.96.0.1"
		openssl ecparam -name prime256v1 -genkey -noout -out accounts.key`, c.Dir, ControlAddress)}
	var tokens []byte
	enrol := func(file, user, group string) (token string) {
		token = rand.Text()
		tokens = fmt.Appendf(tokens, "%s,%s,%s,%s\n", token, user, user, group)
		faults = append(faults, os.WriteFile(c.kubeconfig(file), fmt.Appendf(nil, `apiVersion: v1
kind: Config
current-context: test
clusters: [{name: test, cluster: {server: %q, certificate-authority: %q}}]
users: [{name: test, user: {token: %q}}]
contexts: [{name: test, context: {cluster: test, user: test}}]
`, serverURL, c.path("api.crt"), token), 0o600))
		return token
	}
	c.token = enrol(admin, admin, "system:masters")
	for _, node := range c.Nodes {
		enrol(node.Name, "system:node:"+node.Name, "system:nodes")
	}
	return errors.Join(append(faults, os.WriteFile(c.path("tokens.csv"), tokens, 0o600))...)
}

func (c *Cluster) startAPIServer() error {
	err := script(`ip link add "$1" address 02:00:00:00:00:01 up type bridge
		ip address add "$2/24" dev "$1"
		ip address add "$3/64" dev "$1" nodad`, hostBridge, ControlAddress, controlIPv6)
	if err != nil {
		return err
	}
	const etcdURL = "http://127.0.0.1:2379"
	if _, err := c.Start("etcd", c.Command("etcd", "--data-dir="+c.path("etcd"), "--listen-client-urls="+etcdURL, "--advertise-client-urls="+etcdURL)); err != nil {
		return err
	}
	c.APIServer, err = c.Start("kube-apiserver", c.Command("kube-apiserver",
		"--etcd-servers="+etcdURL, "--advertise-address="+ControlAddress,
		"--tls-cert-file="+c.path("api.crt"), "--tls-private-key-file="+c.path("api.key"),
		"--token-auth-file="+c.path("tokens.csv"), "--authorization-mode=Node,RBAC",
		"--enable-admission-plugins=NodeRestriction,OwnerReferencesPermissionEnforcement",
		"--service-account-key-file="+c.path("accounts.key"), "--service-account-signing-key-file="+c.path("accounts.key"),
		"--service-account-issuer=https://kubernetes.default.svc",
		"--service-cluster-ip-range="+serviceIPv4+","+serviceIPv6,
		"--allow-privileged", "--kubelet-preferred-address-types=InternalIP"))
	return err
}

func (c *Cluster) startControllers() error {
	err := Eventually(func() error {
		_, err := c.Kubectl("get", "--raw=/readyz")
		return err
	})
	if err != nil {
		return err
	}
	for program, args := range map[string][]string{
		"kube-scheduler": nil,
		"kube-controller-manager": {
			"--service-account-private-key-file=" + c.path("accounts.key"), "--root-ca-file=" + c.path("api.crt"),
			"--allocate-node-cidrs", "--cluster-cidr=" + podCIDRs, "--kube-api-qps=200", "--kube-api-burst=200",
			"--flex-volume-plugin-dir=" + c.path("flex-volumes"),
			// A slow machine must not get its nodes declared dead.
			"--node-monitor-grace-period=10m",
		},
	} {
		args = append(args, "--kubeconfig="+c.kubeconfig(admin), "--leader-elect=false", "--secure-port=0")
		process, err := c.Start(program, c.Command(program, args...))
		if err != nil {
			return err
		}
		c.Controllers = append(c.Controllers, process)
	}
	return nil
}
