package etcdutil

import (
	"context"
	"crypto/tls"
	"errors"
	"net"
	"slices"
	"sync"
	"sync/atomic"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
)

// memberConn is a connection to one member. Unlike a clientv3.Client, it does not load-balance, retry or wait for a
// reconnect, so every response and every error comes from that member.
type memberConn struct {
	cluster     *Cluster
	endpoint    endpoint
	client      *grpc.ClientConn
	kv          clientv3.KV
	members     pb.ClusterClient
	maintenance pb.MaintenanceClient
	auth        pb.AuthClient
}

// callEndpoint connects to e, calls use with the connection, and closes it.
func (c *Cluster) callEndpoint(e endpoint, use func(*memberConn) error) error {
	transport := insecure.NewCredentials()
	if e.usesTLS() {
		transport = credentials.NewTLS(c.newTLSConfig(e))
	}
	conn := &memberConn{cluster: c, endpoint: e}
	var lastDialError atomic.Pointer[dialError]
	client, err := grpc.NewClient("passthrough:///etcd",
		grpc.WithAuthority(c.newTLSConfig(e).ServerName),
		grpc.WithTransportCredentials(transport),
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) {
			raw, err := c.dialEndpoint(ctx, e)
			if err != nil {
				lastDialError.Store(&dialError{err})
			}
			return raw, err
		}),
		grpc.WithUnaryInterceptor(conn.interceptCall), grpc.WithStreamInterceptor(conn.interceptStream))
	if err != nil {
		return err
	}
	defer client.Close()
	conn.client = client
	conn.kv = clientv3.NewKVFromKVClient(pb.NewKVClient(client), nil)
	conn.members, conn.maintenance = pb.NewClusterClient(client), pb.NewMaintenanceClient(client)
	conn.auth = pb.NewAuthClient(client)
	err = use(conn)
	if cause := lastDialError.Load(); cause != nil && status.Code(err) == codes.Unavailable {
		return *cause
	}
	return err
}

// dialError preserves the error of [Config.Dial], which gRPC reduces to text.
type dialError struct{ cause error }

func (d dialError) Error() string { return d.cause.Error() }

// Is matches the cause. There is no Unwrap, which would expose the cause's [upgrade.Class]: whatever the dialer's
// error, the only consequence is that the member is unreachable.
func (d dialError) Is(target error) bool { return errors.Is(d.cause, target) }

// callMember is callEndpoint for the endpoint at which m was observed. It classifies the error.
func (c *Cluster) callMember(m Member, use func(*memberConn) error) error {
	e, err := parseEndpoint(m.Endpoint, "", "")
	if err == nil {
		err = c.callEndpoint(e, use)
	}
	if err != nil {
		return classifyCallError(err, m.subject())
	}
	return nil
}

// CallMember calls use with a gRPC connection to m, a member from [ObserveHealth], for a request that this package does
// not offer. The connection has the cluster's credentials, never fails over to another member, and is closed when use
// returns. An error of use that has no [upgrade.Class] is classified as that of an etcd request.
func CallMember(c *Cluster, m Member, use func(*grpc.ClientConn) error) error {
	if err := c.validate(); err != nil {
		return err
	}
	return c.callMember(m, func(conn *memberConn) error { return use(conn.client) })
}

// callAnyEndpoint sends a request to all endpoints concurrently, and cancels the others when one succeeds.
// If none succeeds, it returns the error of endpoints[0].
func callAnyEndpoint[T any](
	ctx context.Context, c *Cluster, endpoints []endpoint, send func(context.Context, *memberConn) (T, error),
) (T, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	results, errs := make([]T, len(endpoints)), make([]error, len(endpoints))
	forEachConcurrently(endpoints, func(i int, e endpoint) {
		errs[i] = c.callEndpoint(e, func(conn *memberConn) (err error) {
			results[i], err = send(ctx, conn)
			return err
		})
		if errs[i] == nil {
			cancel()
		}
	})
	i := max(0, slices.Index(errs, nil))
	return results[i], errs[i]
}

func (c *Cluster) dialEndpoint(ctx context.Context, e endpoint) (net.Conn, error) {
	return c.config.Dial(ctx, e.network(), e.address)
}

func (c *Cluster) newTLSConfig(e endpoint) *tls.Config {
	config := c.config.TLS.Clone()
	if config.ServerName == "" {
		config.ServerName = e.host()
	}
	return config
}

// interceptCall attaches the authentication token, requests a new one if it is missing or has expired, and converts
// gRPC errors to the values of package rpctypes.
func (conn *memberConn) interceptCall(
	ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption,
) error {
	if _, isLogin := req.(*pb.AuthenticateRequest); isLogin || conn.cluster.config.User == "" {
		return rpctypes.Error(invoke(ctx, method, req, reply, cc, opts...))
	}
	if authorized, ok := conn.attachToken(ctx); ok {
		err := rpctypes.Error(invoke(authorized, method, req, reply, cc, opts...))
		if !matchesAny(err, rpctypes.ErrInvalidAuthToken, rpctypes.ErrAuthOldRevision, rpctypes.ErrUserEmpty) {
			return err
		}
	}
	if err := conn.refreshToken(ctx); err != nil {
		return err
	}
	authorized, _ := conn.attachToken(ctx)
	return rpctypes.Error(invoke(authorized, method, req, reply, cc, opts...))
}

// interceptStream attaches the authentication token of the last unary call.
func (conn *memberConn) interceptStream(
	ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, open grpc.Streamer, opts ...grpc.CallOption,
) (grpc.ClientStream, error) {
	authorized, _ := conn.attachToken(ctx)
	return open(authorized, desc, cc, method, opts...)
}

// attachToken adds the endpoint's cached token to ctx. It returns false if no token has been requested yet.
func (conn *memberConn) attachToken(ctx context.Context) (context.Context, bool) {
	conn.cluster.mu.Lock()
	defer conn.cluster.mu.Unlock()
	token, ok := conn.cluster.tokens[conn.endpoint]
	if token != "" {
		ctx = metadata.AppendToOutgoingContext(ctx, rpctypes.TokenFieldNameGRPC, token)
	}
	return ctx, ok
}

func (conn *memberConn) refreshToken(ctx context.Context) error {
	c := conn.cluster
	token, err := conn.requestToken(ctx)
	if isUnsupportedForLearner(err) { // A learner accepts tokens, but issues none.
		voters := slices.Concat(c.seeds, c.loadKnownEndpoints().endpoints)
		token, err = callAnyEndpoint(ctx, c, voters, func(ctx context.Context, voter *memberConn) (string, error) {
			return voter.requestToken(ctx)
		})
	}
	if err != nil {
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.tokens[conn.endpoint] = token
	return nil
}

func (conn *memberConn) requestToken(ctx context.Context) (string, error) {
	request := &pb.AuthenticateRequest{Name: conn.cluster.config.User, Password: conn.cluster.config.Password}
	resp, err := conn.auth.Authenticate(clientv3.WithRequireLeader(ctx), request)
	if errors.Is(err, rpctypes.ErrAuthNotEnabled) {
		return "", nil
	}
	return resp.GetToken(), err
}

// forEachConcurrently calls visit for each item in its own goroutine, and waits for all of them.
func forEachConcurrently[T any](items []T, visit func(int, T)) {
	var wg sync.WaitGroup
	for i, item := range items {
		wg.Go(func() { visit(i, item) })
	}
	wg.Wait()
}
