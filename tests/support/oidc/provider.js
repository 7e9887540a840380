// A real OpenID Connect provider on loopback. Its sign-in page accepts whoever the query describes.
import Provider from "oidc-provider";

const port = Number(process.argv[2]);
const people = new Map();
const provider = new Provider(`http://127.0.0.1:${port}`, {
  clients: [
    {
      client_id: "coterie",
      client_secret: process.env.CLIENT_SECRET,
      application_type: "native",
      redirect_uris: ["http://127.0.0.1/callback"],
    },
  ],
  claims: { openid: ["sub"], profile: ["preferred_username", "groups"], email: ["email"] },
  features: { devInteractions: { enabled: false } },
  pkce: { required: () => true },
  findAccount: (_, sub) => ({ accountId: sub, claims: () => people.get(sub) }),
});

provider.use(async (ctx, next) => {
  if (ctx.path.startsWith("/interaction/")) {
    const person = JSON.parse(ctx.query.person);
    people.set(person.sub, person);
    const grant = new provider.Grant({ accountId: person.sub, clientId: "coterie" });
    grant.addOIDCScope("openid profile email");
    const result = { login: { accountId: person.sub }, consent: { grantId: await grant.save() } };
    return ctx.redirect(await provider.interactionResult(ctx.req, ctx.res, result));
  }
  await next();
  // For one subject, the ID token is changed after it was signed.
  if (ctx.body?.id_token && ctx.oidc.account.accountId === "altered") {
    const [header, payload, signature] = ctx.body.id_token.split(".");
    const claims = { ...JSON.parse(Buffer.from(payload, "base64url")), groups: ["ops"] };
    ctx.body.id_token = [header, Buffer.from(JSON.stringify(claims)).toString("base64url"), signature].join(".");
  }
});

provider.listen(port, "127.0.0.1", () => console.log("listening"));
