package diagnose

import (
	"encoding/json"

	"sigs.k8s.io/yaml"

	"github.com/quorate-go/quorate/skew"
)

// extraArgs is a component's extra arguments as --name=value. It decodes from the
// map of kubeadm's v1beta3 and from the list of v1beta4.
type extraArgs []string

func (e *extraArgs) UnmarshalJSON(data []byte) error {
	var list []struct{ Name, Value string }
	if json.Unmarshal(data, &list) == nil {
		for _, arg := range list {
			*e = append(*e, "--"+arg.Name+"="+arg.Value)
		}
		return nil
	}
	var byName map[string]string
	err := json.Unmarshal(data, &byName)
	for name, value := range byName {
		*e = append(*e, "--"+name+"="+value)
	}
	return err
}

// clusterConfiguration holds the fields of kubeadm's ClusterConfiguration that this package checks.
type clusterConfiguration struct {
	// flags holds each component's extra arguments.
	flags        map[skew.Component]skew.Flags
	etcdImageTag string
	parseErr     error
}

func parseClusterConfiguration(text string) clusterConfiguration {
	type component struct {
		ExtraArgs extraArgs
		ImageTag  string
	}
	var config struct {
		APIServer, ControllerManager, Scheduler component
		Etcd                                    struct{ Local component }
	}
	err := yaml.Unmarshal([]byte(text), &config)
	return clusterConfiguration{etcdImageTag: config.Etcd.Local.ImageTag, parseErr: err, flags: map[skew.Component]skew.Flags{
		skew.APIServer:         skew.ParseFlags(config.APIServer.ExtraArgs),
		skew.ControllerManager: skew.ParseFlags(config.ControllerManager.ExtraArgs),
		skew.Scheduler:         skew.ParseFlags(config.Scheduler.ExtraArgs),
		skew.Etcd:              skew.ParseFlags(config.Etcd.Local.ExtraArgs),
	}}
}
