package kubeadm

import (
	"context"
	"encoding/json"
	"fmt"
	"regexp"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/yaml"

	"github.com/quorate-go/quorate/upgrade"
)

// The roles of an add-on's objects. Each is the prefix of that object's settings.
const (
	workloadRole       = "workload"
	serviceRole        = "service"
	serviceAccountRole = "serviceAccount"
	clusterRoleRole    = "clusterRole"
	configMapRole      = "configMap"
)

// addonObject is an object that kubeadm overwrites completely.
type addonObject struct{ role, path string }

// addonObjects lists the objects that are compared, by add-on and kind. kubeadm itself migrates CoreDNS's ConfigMap.
var addonObjects = map[string]map[string]addonObject{
	coreDNS: {
		"Deployment":     {workloadRole, "/apis/apps/v1/namespaces/kube-system/deployments/coredns"},
		"Service":        {serviceRole, "/api/v1/namespaces/kube-system/services/kube-dns"},
		"ServiceAccount": {serviceAccountRole, "/api/v1/namespaces/kube-system/serviceaccounts/coredns"},
		"ClusterRole":    {clusterRoleRole, "/apis/rbac.authorization.k8s.io/v1/clusterroles/system:coredns"},
	},
	kubeProxy: {
		"DaemonSet":      {workloadRole, "/apis/apps/v1/namespaces/kube-system/daemonsets/kube-proxy"},
		"ServiceAccount": {serviceAccountRole, "/api/v1/namespaces/kube-system/serviceaccounts/kube-proxy"},
		"ConfigMap":      {configMapRole, "/api/v1/namespaces/kube-system/configmaps/kube-proxy"},
	},
}

func getWorkloadPath(addon string) string {
	if addon == coreDNS {
		return addonObjects[addon]["Deployment"].path
	}
	return addonObjects[addon]["DaemonSet"].path
}

// printedSeparator starts each object that kubeadm prints. A patched object follows it on the same line.
var printedSeparator = regexp.MustCompile(`(?m)^---`)

// addonState holds an add-on's objects by role.
type addonState map[string]object

// fetchAddon returns the current objects of an add-on, and the printed objects as the apiserver would store them, with
// defaults and the mutations of admission webhooks. An object that does not exist is omitted from both.
func fetchAddon(ctx context.Context, client rest.Interface, addon string, printed []byte) (current, target addonState, err error) {
	current, target = addonState{}, addonState{}
	// kubeadm's messages about patches precede the first separator.
	for _, document := range printedSeparator.Split(string(printed), -1)[1:] {
		var rendered, stored, replaced object
		if err := yaml.Unmarshal([]byte(document), &rendered); err != nil {
			return nil, nil, upgrade.Invalidf(ReasonKubeadmFailed, "kubeadm printed an object that is not YAML: %w", err)
		}
		compared, ok := addonObjects[addon][getString(rendered, "kind")]
		if !ok {
			continue
		}
		err := decodeResponse(client.Get().AbsPath(compared.path).Do(ctx), &stored)
		if err == nil {
			update := client.Put().AbsPath(compared.path).Param("dryRun", metav1.DryRunAll).SetHeader("Content-Type", "application/json")
			err = decodeResponse(update.Body([]byte(formatJSON(rendered))).Do(ctx), &replaced)
		}
		if apierrors.IsNotFound(err) {
			continue
		} else if err != nil {
			hint := "fix the cause, or add addon/" + addon + " to skipPhases"
			return nil, nil, classifyDryRunError(err, "kubeadm's update of "+compared.path, hint)
		}
		current[compared.role], target[compared.role] = stored, replaced
	}
	return current, target, nil
}

// newWorkloadPatch returns the request that applies [addonTarget.patch].
func newWorkloadPatch(client rest.Interface, addon string, patch []byte) *rest.Request {
	return client.Patch(types.JSONPatchType).AbsPath(getWorkloadPath(addon)).Body(patch)
}

func checkWorkloadPatch(ctx context.Context, client rest.Interface, addon string, patch []byte) error {
	if patch == nil {
		return nil
	}
	err := newWorkloadPatch(client, addon, patch).Param("dryRun", metav1.DryRunAll).Do(ctx).Error()
	return classifyDryRunError(err, "the add-on with its kept edits", "if edits depend on each other, keep or discard all of them")
}

func classifyDryRunError(err error, subject, hint string) error {
	switch {
	case err == nil:
		return nil
	case apierrors.IsInvalid(err) || apierrors.IsForbidden(err) || apierrors.IsBadRequest(err):
		return upgrade.Invalidf(ReasonKubeadmFailed, "the apiserver would reject %s: %w", subject, err).WithHint(hint)
	}
	return fmt.Errorf("dry-run %s: %w", subject, err)
}

func decodeResponse(result rest.Result, into *object) error {
	if err := result.Error(); err != nil {
		return err
	}
	body, _ := result.Raw() // It returns the same error as result.Error.
	return json.Unmarshal(body, into)
}
