package main

import (
	"context"
	"fmt"
	"net"
	"net/url"
	"path/filepath"
	"strings"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/embed"
	"go.uber.org/zap"
)

// member is an etcd server inside this process.
type member struct {
	name, dir    string
	client, peer url.URL
	server       *embed.Etcd
}

type members []*member

// startCluster starts three members. It returns them and a fourth member that is not started.
func startCluster(ctx context.Context, dir string) (members, error) {
	urls, err := allocateURLs(8)
	if err != nil {
		return nil, err
	}
	var allMembers members
	var initial []string
	for i := range 4 {
		name := fmt.Sprint("etcd", i+1)
		allMembers = append(allMembers, &member{name: name, dir: filepath.Join(dir, name), client: urls[2*i], peer: urls[2*i+1]})
		initial = append(initial, name+"="+allMembers[i].peer.String())
	}
	for _, m := range allMembers[:3] {
		if err := m.start(strings.Join(initial[:3], ","), "new"); err != nil {
			return allMembers, err
		}
	}
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	for _, m := range allMembers[:3] {
		select {
		case <-m.server.Server.ReadyNotify():
		case <-ctx.Done():
			return allMembers, fmt.Errorf("starting %s: %w", m.name, ctx.Err())
		}
	}
	return allMembers, nil
}

// allocateURLs returns n URLs with unused ports on the loopback interface.
func allocateURLs(n int) ([]url.URL, error) {
	var urls []url.URL
	for range n {
		listener, err := net.Listen("tcp", "127.0.0.1:0")
		if err != nil {
			return nil, err
		}
		defer listener.Close()
		urls = append(urls, url.URL{Scheme: "http", Host: listener.Addr().String()})
	}
	return urls, nil
}

func (m *member) start(initialCluster, state string) (err error) {
	config := embed.NewConfig()
	config.Name, config.Dir, config.InitialCluster, config.ClusterState = m.name, m.dir, initialCluster, state
	config.ListenClientUrls, config.AdvertiseClientUrls = []url.URL{m.client}, []url.URL{m.client}
	config.ListenPeerUrls, config.AdvertisePeerUrls = []url.URL{m.peer}, []url.URL{m.peer}
	config.ElectionMs = 5000 // With the default of one second, a slow disk or a busy machine changes the leader.
	config.ZapLoggerBuilder = embed.NewZapLoggerBuilder(zap.NewNop())
	m.server, err = embed.StartEtcd(config)
	return err
}

func (m *member) stop() {
	if m.server != nil {
		m.server.Close()
		m.server = nil
	}
}

func (ms members) stop() {
	for _, m := range ms {
		if m.server != nil {
			m.server.Server.HardStop() // Skip the leadership transfer of a graceful stop.
		}
		m.stop()
	}
}

func (ms members) endpoints() (urls []string) {
	for _, m := range ms {
		urls = append(urls, m.client.String())
	}
	return urls
}

func (ms members) newClient() (*clientv3.Client, error) {
	return clientv3.New(clientv3.Config{Endpoints: ms.endpoints(), Logger: zap.NewNop()})
}
