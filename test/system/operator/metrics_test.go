//go:build system

package operator

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/ib-cni/ib-cni/pkg/agent"
	"github.com/ib-cni/ib-cni/test/lab"
	"github.com/ib-cni/ib-cni/test/lab/scene"
)

const metricsAddress = "127.0.0.1:9477" // in the node's namespace

func get(t *testing.T, node *lab.Node, path string, wantStatus int) string {
	t.Helper()
	client := http.Client{Transport: &http.Transport{DialContext: node.Dial, DisableKeepAlives: true}}
	response, err := client.Get("http://" + metricsAddress + path)
	scene.Must(t, err)
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	if err != nil || response.StatusCode != wantStatus {
		t.Fatalf("%s: %s, %v: %s", path, response.Status, err, body)
	}
	return string(body)
}

func monitoringFile(t *testing.T, name string) string {
	text, err := os.ReadFile(checkout + "deploy/monitoring/" + name)
	scene.Must(t, err)
	return string(text)
}

func TestMetrics(t *testing.T) {
	t.Parallel()
	p := newPair(t, scene.Partitions, "--metrics-address", metricsAddress)
	scene.Talk(t, p.near, p.far)
	get(t, p.left, "/readyz", http.StatusOK)
	text := get(t, p.left, "/metrics", http.StatusOK)
	wantAll(t, text, `ib_cni_pods{pkey="0x8010",port="soft0:1"} 1`, `ib_cni_requests_total{result="ok",verb="ADD"} 1`)
	if strings.Contains(text, "near") || strings.Contains(text, p.far.IPv4().String()) {
		t.Errorf("a label names a pod or a neighbour:\n%s", text)
	}
	alerted := regexp.MustCompile(`reason=~"(.*)"`).FindStringSubmatch(monitoringFile(t, "rules.yaml"))[1]
	for reason := range strings.SplitSeq(alerted, "|") {
		wantAll(t, text, `reason="`+reason+`"`)
	}
	lint := exec.Command("promtool", "check", "metrics")
	lint.Stdin = strings.NewReader(text)
	output(t, lint)

	scene.Must(t, p.left.SetLink(false))
	awaitReport(t, p.left, func(report agent.Report) bool { return !report.Ready && isCutOff(report) })
	get(t, p.left, "/healthz", http.StatusOK)
	wantAll(t, get(t, p.left, "/readyz", http.StatusServiceUnavailable), "no port is active")
	wantAll(t, get(t, p.left, "/metrics", http.StatusOK), `ib_cni_partition_up{pkey="0x8010",port="soft0:1"} 0`)
	wantRefusal(t, p.left.AgentCommand("run", "--metrics-address", "9477"), "--metrics-address", ":9477")
}

func TestUpgradeWithMetricsAndACapture(t *testing.T) {
	t.Parallel()
	node := bareNode(t, scene.Partitions)
	node.Args = []string{"--metrics-address", metricsAddress}
	scene.Must(t, node.Start())
	scene.Pod(t, node, "pod", scene.Red)
	capture, err := node.Lab.Start("capture", node.AgentCommand("capture", "--pkey", "0x8010", "-w", os.DevNull))
	scene.Must(t, errors.Join(err, capture.AwaitLog("Capturing")))

	scene.Must(t, node.Start())
	scene.Must(t, errors.Join(node.Agent.AwaitLog("Serving metrics"), capture.AwaitLog("ended early")))
	scene.Must(t, lab.Eventually(func() error {
		if sockets := output(t, node.Command("ss", "--listening", "--tcp", "--no-header")); strings.Count(sockets, metricsAddress) != 1 {
			return fmt.Errorf("the old agent has kept the port:\n%s", sockets)
		}
		return nil
	}))
	wantAll(t, get(t, node, "/metrics", http.StatusOK), "ib_cni_ready 1", `ib_cni_pods{pkey="0x8010",port="soft0:1"} 1`)
}

func TestRulesAndDashboard(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	_, rules, _ := strings.Cut(monitoringFile(t, "rules.yaml"), "\nspec:\n")
	var dashboard struct {
		Panels []struct{ Targets []struct{ Expr string } }
	}
	scene.Must(t, json.Unmarshal([]byte(monitoringFile(t, "dashboard.json")), &dashboard))
	rules += "    - name: dashboard\n      rules:\n"
	for i, panel := range dashboard.Panels {
		rules += fmt.Sprintf("        - {record: panel%d, expr: %q}\n", i, strings.ReplaceAll(panel.Targets[0].Expr, "$__rate_interval", "1m"))
	}
	scene.Must(t, os.WriteFile(filepath.Join(dir, "rules.yaml"), []byte(rules), 0o600))
	scene.Must(t, os.CopyFS(dir, os.DirFS("testdata")))
	wantAll(t, output(t, exec.Command("promtool", "test", "rules", filepath.Join(dir, "alerts.yaml"))), "SUCCESS")
}
