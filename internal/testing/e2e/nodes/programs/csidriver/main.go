// Command csidriver is the node service of a CSI driver for tests. A volume is a
// directory that every node can reach, named by its path, so only
// Kubernetes keeps two nodes from writing to it.
//
//	csidriver DRIVER-NAME
package main

import (
	"context"
	"errors"
	"io/fs"
	"log"
	"net"
	"os"
	"path/filepath"
	"syscall"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	registration "k8s.io/kubelet/pkg/apis/pluginregistration/v1"
)

type driver struct {
	csi.UnimplementedNodeServer
	registration.UnimplementedRegistrationServer
	name string
}

func main() {
	if len(os.Args) != 2 {
		log.Fatal("usage: csidriver DRIVER-NAME")
	}
	d := &driver{name: os.Args[1]}
	socket := filepath.Join("/var/lib/kubelet/plugins_registry", d.name+".sock")
	_ = os.Remove(socket) // The previous boot may have left it.
	listener, err := net.Listen("unix", socket)
	if err != nil {
		log.Fatal(err)
	}
	server := grpc.NewServer()
	csi.RegisterNodeServer(server, d)
	registration.RegisterRegistrationServer(server, d)
	log.Fatal(server.Serve(listener))
}

func (d *driver) GetInfo(context.Context, *registration.InfoRequest) (*registration.PluginInfo, error) {
	return &registration.PluginInfo{Type: registration.CSIPlugin, Name: d.name, SupportedVersions: []string{"1.0.0"}}, nil
}

func (*driver) NotifyRegistrationStatus(
	_ context.Context, status *registration.RegistrationStatus,
) (*registration.RegistrationStatusResponse, error) {
	if !status.PluginRegistered {
		log.Fatal(status.Error) // The service is restarted, and registers again.
	}
	return &registration.RegistrationStatusResponse{}, nil
}

func (*driver) NodeGetInfo(context.Context, *csi.NodeGetInfoRequest) (*csi.NodeGetInfoResponse, error) {
	name, err := os.Hostname()
	return &csi.NodeGetInfoResponse{NodeId: name}, err
}

func (*driver) NodeGetCapabilities(context.Context, *csi.NodeGetCapabilitiesRequest) (*csi.NodeGetCapabilitiesResponse, error) {
	return &csi.NodeGetCapabilitiesResponse{}, nil
}

func (*driver) NodePublishVolume(_ context.Context, r *csi.NodePublishVolumeRequest) (*csi.NodePublishVolumeResponse, error) {
	if err := errors.Join(unmount(r.TargetPath), os.MkdirAll(r.TargetPath, 0o755)); err != nil {
		return nil, err
	}
	return &csi.NodePublishVolumeResponse{}, syscall.Mount(r.VolumeId, r.TargetPath, "", syscall.MS_BIND, "")
}

func (*driver) NodeUnpublishVolume(_ context.Context, r *csi.NodeUnpublishVolumeRequest) (*csi.NodeUnpublishVolumeResponse, error) {
	return &csi.NodeUnpublishVolumeResponse{}, unmount(r.TargetPath)
}

// unmount removes a mount point, which may not exist or not be mounted.
func unmount(path string) error {
	_ = syscall.Unmount(path, 0) // If it stays mounted, Remove fails.
	if err := os.Remove(path); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}
