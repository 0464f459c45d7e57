package kube

import (
	"fmt"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/ib-cni/ib-cni/pkg/api"
	"github.com/ib-cni/ib-cni/pkg/ib"
)

const anyNamespace = "*"

// A Policy lists the namespaces that may use each partition. An empty one allows
// everything; any other, only what it lists.
type Policy map[ib.PKey][]string

// ParsePolicy reads rules such as 0x8010=storage,backup and 0x8020=*.
func ParsePolicy(rules []string) (Policy, error) {
	policy := make(Policy)
	for _, rule := range rules {
		key, list, found := strings.Cut(rule, "=")
		if !found {
			return nil, fmt.Errorf("%.100q is no rule: write PKEY=NAMESPACE,... such as 0x8010=storage,backup", rule)
		}
		pkey, err := ib.ParsePKey(key)
		if err != nil {
			return nil, err
		}
		for namespace := range strings.SplitSeq(list, ",") {
			if namespace != anyNamespace && len(validation.IsDNS1123Label(namespace)) > 0 {
				return nil, fmt.Errorf("%.100q is not the name of a namespace: list names with commas and no spaces, or write * for all", namespace)
			}
			policy[pkey] = append(policy[pkey], namespace)
		}
	}
	return policy, nil
}

func (p Policy) permit(pkey ib.PKey, namespace string) error {
	allowed := p[pkey.Full()]
	if len(p) == 0 || slices.Contains(allowed, anyNamespace) || slices.Contains(allowed, namespace) {
		return nil
	}
	return api.Errorf(api.CodeForbidden, "the namespace %.100q may not use partition %v: an administrator can list it in ib-agent's --allow", namespace, pkey)
}
