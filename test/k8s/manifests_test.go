//go:build k8s

package k8s

import (
	"encoding/json"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	"sigs.k8s.io/yaml"

	"github.com/ib-cni/ib-cni/pkg/api"
	"github.com/ib-cni/ib-cni/test/lab"
	"github.com/ib-cni/ib-cni/test/lab/scene"
)

var separator = regexp.MustCompile(`(?m)^---$`)

func TestGeneratedManifestsAreCurrent(t *testing.T) {
	fresh := t.TempDir()
	cmd := exec.Command(checkout+"/scripts/manifests", fresh)
	cmd.Env = []string{"PATH=" + *programs + ":" + os.Getenv("PATH"), "HOME=" + t.TempDir()}
	_, err := lab.Output(cmd)
	scene.Must(t, err)
	scene.Must(t, fs.WalkDir(os.DirFS(fresh), ".", func(path string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			if diff := cmp.Diff(read(t, checkout+"/deploy/k8s/"+path), read(t, filepath.Join(fresh, path))); diff != "" {
				t.Errorf("%s differs from the chart: run make manifests\n%s", path, diff)
			}
		}
		return err
	}))
}

func TestKustomizeAndHelmAgree(t *testing.T) {
	for _, c := range []struct {
		base             string
		components, args []string
		values           string
	}{
		{base: "."},
		{base: "primary", values: "primary.enabled=true"},
		{base: "software-fabric", values: "softwareFabric.enabled=true"},
		{base: "primary", components: []string{"software-fabric"}, values: "primary.enabled=true,softwareFabric.enabled=true"},
		{base: "base", components: []string{"k3s"}, values: "cni.binDir=/var/lib/rancher/k3s/data/cni,cni.confDir=/var/lib/rancher/k3s/agent/etc/cni/net.d"},
		{base: "base", args: []string{"--allow=0x8010=a,b", "--workers=2"}, values: "allow.0x8010={a,b},extraArgs={--workers=2}"},
	} {
		kustomized := render(t, "kubectl", "kustomize", overlay(t, c.base, c.components, c.args))
		templated := render(t, "helm", "template", "ib-cni", chart, "--namespace=kube-system", "--set="+c.values)
		// A patch moves the volumes that it touches to the front.
		anyOrder := cmpopts.SortSlices(func(a, b any) bool { return fmt.Sprint(a) < fmt.Sprint(b) })
		if diff := cmp.Diff(kustomized, templated, anyOrder); diff != "" || len(templated) == 0 {
			t.Errorf("%+v (-kustomize +helm):\n%s", c, diff)
		}
	}
}

var primaryFlag = regexp.MustCompile(`"--primary=(?:[^"\\]|\\.)*"`)

// render returns the objects that a program prints, with the config list as an object.
func render(t *testing.T, program string, args ...string) (objects []any) {
	cmd := exec.Command(filepath.Join(*programs, program), args...)
	cmd.Env = []string{"HOME=" + t.TempDir()}
	text, err := lab.Output(cmd)
	scene.Must(t, err)
	for _, document := range separator.Split(text, -1) {
		encoded, err := yaml.YAMLToJSON([]byte(document))
		scene.Must(t, err)
		encoded = primaryFlag.ReplaceAllFunc(encoded, func(quoted []byte) []byte {
			var flag string
			scene.Must(t, json.Unmarshal(quoted, &flag))
			return []byte(strings.TrimPrefix(flag, "--primary="))
		})
		var object any
		if scene.Must(t, json.Unmarshal(encoded, &object)); object != nil {
			objects = append(objects, object)
		}
	}
	return objects
}

func TestExamplesAreValid(t *testing.T) {
	for file, want := range map[string]int{"partition.yaml": 1, "rails.yaml": 8, "from-ipoib-cni.yaml": 1} {
		configs := exampleConfigs(t, file)
		if len(configs) != want {
			t.Errorf("%s has %d networks, and not %d", file, len(configs), want)
		}
		for _, config := range configs {
			if _, err := api.ParseConfig([]byte(config)); err != nil {
				t.Errorf("%s: %v", file, err)
			}
		}
	}
}

// exampleConfigs returns the CNI configs of an example's NetworkAttachmentDefinitions.
func exampleConfigs(t *testing.T, file string) (configs []string) {
	for _, document := range separator.Split(read(t, checkout+"/deploy/k8s/examples/"+file), -1) {
		var object struct{ Spec struct{ Config string } }
		if scene.Must(t, yaml.Unmarshal([]byte(document), &object)); object.Spec.Config != "" {
			configs = append(configs, object.Spec.Config)
		}
	}
	return configs
}

func read(t *testing.T, path string) string {
	text, err := os.ReadFile(path)
	scene.Must(t, err)
	return string(text)
}
